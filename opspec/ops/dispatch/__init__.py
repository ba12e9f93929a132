"""Expert dispatch: send each routed token to one physical copy of its expert."""
