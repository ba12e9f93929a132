// <cmath>, <cstdlib>, <cstring>, <cstdio> and their C names. NVRTC has the functions, but not in std.
#include <cstdint>
namespace std {
using ::abs, ::labs, ::llabs, ::fabs, ::fabsf, ::fmax, ::fmaxf, ::fmin, ::fminf, ::fdim, ::fma, ::fmaf, ::copysign, ::copysignf;
using ::ceil, ::ceilf, ::floor, ::floorf, ::trunc, ::truncf, ::round, ::roundf, ::rint, ::rintf, ::nearbyint, ::nearbyintf;
using ::lround, ::llround, ::lrint, ::llrint, ::fmod, ::fmodf, ::remainder, ::remquo, ::modf, ::nextafter;
using ::exp, ::expf, ::exp2, ::exp2f, ::expm1, ::expm1f, ::log, ::logf, ::log2, ::log2f, ::log10, ::log10f, ::log1p, ::log1pf;
using ::frexp, ::frexpf, ::ldexp, ::ldexpf, ::scalbn, ::ilogb, ::logb, ::pow, ::powf, ::sqrt, ::sqrtf, ::cbrt, ::hypot;
using ::sin, ::sinf, ::cos, ::cosf, ::tan, ::tanf, ::asin, ::acos, ::atan, ::atan2;
using ::sinh, ::cosh, ::tanh, ::tanhf, ::asinh, ::acosh, ::atanh, ::erf, ::erff, ::erfc, ::lgamma, ::tgamma;
using ::isnan, ::isinf, ::isfinite, ::signbit;
using ::memcpy, ::memset, ::malloc, ::free, ::printf;
}
