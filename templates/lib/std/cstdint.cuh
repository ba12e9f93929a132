// <cstdint> and <stdint.h>. The types are those of libcu++ under NVRTC, so the two can be included together.
#include <climits>
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t, intptr_t, intmax_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t, uintptr_t, uintmax_t;
typedef unsigned short ushort;  // these three come from glibc's <sys/types.h>, which nvcc always includes
typedef unsigned int uint;
typedef unsigned long ulong;

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::intptr_t, ::intmax_t, ::ptrdiff_t;
using ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uintptr_t, ::uintmax_t, ::size_t;
}

#define INT32_C(x) x
#define UINT32_C(x) x##u
#define INT64_C(x) x##ll
#define UINT64_C(x) x##ull
