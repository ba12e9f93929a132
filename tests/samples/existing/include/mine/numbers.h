#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace mine {
struct Span { const float* __restrict__ data; int length; };
enum class Sign : unsigned char { plus, minus };
}
