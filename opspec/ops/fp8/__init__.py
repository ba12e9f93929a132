"""FP8 quantisation in DeepSeek-V3's formats."""
