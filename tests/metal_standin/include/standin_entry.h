// Calls a kernel with the runtime's arguments, each converted to the type of its parameter.
#pragma once

namespace standin {

template <class T> struct Bind {
  static T from(Argument a) { return T(a.x); }
};
template <> struct Bind<uint3> {
  static uint3 from(Argument a) { return uint3{uint(a.x), uint(a.y), uint(a.z)}; }
};
template <class T> struct Bind<T&> {
  static T& from(Argument a) { return *(T*)a.x; }
};

template <class, int... I> struct Caller {
  template <class... P> static void call(void (*function)(P...), const Argument* arguments) {
    function(Bind<P>::from(arguments[I])...);
  }
};

template <class... P> void call(void (*function)(P...), const Argument* arguments) {
  __make_integer_seq<Caller, int, sizeof...(P)>::call(function, arguments);
}

// The size of the smallest piece of a threadgroup variable that one thread may own.
template <class T> constexpr int item_bytes = __is_class(T) ? 2 : sizeof(T) < 4 ? sizeof(T) : 4;

}  // namespace standin
