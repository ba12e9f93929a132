// Describes the parameters of a user's __global__ function, as numbers that codegen/cuda/signature.py reads back.
// It comes after the user's file, so it has no names in capitals, such as T or N, which may be macros there.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace opspec_signature {

enum Number { kOther, kSigned, kUnsigned, kBool, kF32, kF64, kF16, kBF16, kE4M3, kE5M2 };
enum Form { kValue, kPointer, kItems };

// Enumerators, since a constexpr variable would be left in the module.
template <int kKind, int kBytes> struct Known { enum { kind = kKind, size = kBytes }; };
template <class Ty, bool = __is_enum(Ty)> struct NumberOf : Known<kOther, 0> {};
template <class Ty> struct NumberOf<Ty, true> : NumberOf<__underlying_type(Ty)> {};
template <> struct NumberOf<char> : Known<kSigned, sizeof(char)> {};
template <> struct NumberOf<signed char> : Known<kSigned, sizeof(signed char)> {};
template <> struct NumberOf<short> : Known<kSigned, sizeof(short)> {};
template <> struct NumberOf<int> : Known<kSigned, sizeof(int)> {};
template <> struct NumberOf<long> : Known<kSigned, sizeof(long)> {};
template <> struct NumberOf<long long> : Known<kSigned, sizeof(long long)> {};
template <> struct NumberOf<unsigned char> : Known<kUnsigned, sizeof(unsigned char)> {};
template <> struct NumberOf<unsigned short> : Known<kUnsigned, sizeof(unsigned short)> {};
template <> struct NumberOf<unsigned> : Known<kUnsigned, sizeof(unsigned)> {};
template <> struct NumberOf<unsigned long> : Known<kUnsigned, sizeof(unsigned long)> {};
template <> struct NumberOf<unsigned long long> : Known<kUnsigned, sizeof(unsigned long long)> {};
template <> struct NumberOf<bool> : Known<kBool, sizeof(bool)> {};
template <> struct NumberOf<float> : Known<kF32, sizeof(float)> {};
template <> struct NumberOf<double> : Known<kF64, sizeof(double)> {};
template <> struct NumberOf<__half> : Known<kF16, 2> {};
template <> struct NumberOf<__nv_bfloat16> : Known<kBF16, 2> {};
template <> struct NumberOf<__nv_fp8_e4m3> : Known<kE4M3, 1> {};
template <> struct NumberOf<__nv_fp8_e5m2> : Known<kE5M2, 1> {};

// A type's form, and the number that it is, points to or holds several of.
template <int kForm, class Ty> struct Is : NumberOf<Ty> { enum { form = kForm }; };
template <class Ty> struct Bare { using Type = Ty; };
template <class Ty> struct Bare<const volatile Ty> { using Type = Ty; };
template <class Ty> using Unqualified = typename Bare<const volatile Ty>::Type;
template <class Ty> struct Describe : Is<kValue, Ty> {};
template <class Ty> struct Describe<Ty*> : Is<kPointer, Unqualified<Ty>> {};
template <class Ty> struct Describe<Ty* __restrict__> : Describe<Ty*> {};
template <class Ty, unsigned long kCount> struct Describe<Ty[kCount]> : Is<kItems, Ty> {};
#define OPSPEC_VECTOR(name) template <> struct Describe<name> : Is<kItems, decltype(name::x)> {};
#define OPSPEC_VECTORS(name) OPSPEC_VECTOR(name##2) OPSPEC_VECTOR(name##3) OPSPEC_VECTOR(name##4)
OPSPEC_VECTORS(float) OPSPEC_VECTORS(int) OPSPEC_VECTORS(uint) OPSPEC_VECTOR(dim3) OPSPEC_VECTOR(double2) OPSPEC_VECTOR(double3)

// A parameter is the `value` of a Box, so that one expression reaches it or any member of it.
template <class Ty> struct Box { Ty value; };
template <int kAt, class... Tys> struct Nth { using Type = Box<char>; };
template <int kAt, class Ty, class... Tys> struct Nth<kAt, Ty, Tys...> : Nth<kAt - 1, Tys...> {};
template <class Ty, class... Tys> struct Nth<0, Ty, Tys...> { using Type = Box<Ty>; };
template <class... Tys> struct Parameters {
  enum { count = sizeof...(Tys) };
  template <int kAt> using At = typename Nth<kAt, Tys...>::Type;
};
template <class... Tys> Parameters<Tys...> parameters(void (*)(Tys...));
template <class Ty> Describe<Unqualified<Ty>> describe(Ty&);

}

#define OPSPEC_AT(kAt, member) ((opspec_parameters::At<kAt>*)0)->value member
#define OPSPEC_TYPE(kAt, member) decltype(opspec_signature::describe(OPSPEC_AT(kAt, member)))
#define OPSPEC_ROW(kAt, member) (int)__INTADDR__(&OPSPEC_AT(kAt, member)), sizeof(OPSPEC_AT(kAt, member)), OPSPEC_TYPE(kAt, member)::form, OPSPEC_TYPE(kAt, member)::kind, OPSPEC_TYPE(kAt, member)::size
#define OPSPEC_HOLDS(kAt, member, index) static_assert(int(OPSPEC_TYPE(kAt, member)::form) == opspec_signature::kItems && sizeof(OPSPEC_AT(kAt, member)) > index * sizeof(OPSPEC_AT(kAt, member)[0]), "it is not an array that has this item");
