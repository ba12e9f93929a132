// The value of u that both the state and the skip connection see.
template <bool FP8> __forceinline__ float channel_input(T u) { return FP8 ? float(e4m3(float(u))) : float(u); }
