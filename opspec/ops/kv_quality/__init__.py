"""What compressing a KV cache does to attention."""
