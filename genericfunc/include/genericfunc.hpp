// Generic functions and targets for C++17, over the table in genericfunc.h. Every use needs the GIL.
#ifndef GENERICFUNC_HPP
#define GENERICFUNC_HPP

#include "genericfunc.h"
#include "genericfunc_object.hpp"

#include <optional>
#include <tuple>

#ifdef __GLIBCXX__
#include <cxxabi.h>
#endif

namespace genericfunc GENERICFUNC_HIDDEN {

// The only parameter of a function that takes any arguments. It is valid until that function returns.
class Args {
  public:
    Args(PyObject *const *values, Py_ssize_t count, PyObject *names) : values_(values), count_(count), names_(names) {}

    size_t size() const noexcept { return size_t(count_); }
    Object operator[](size_t position) const {
        if (position >= size()) detail::RefuseArgument("Positional argument %zu is missing.", position + 1);
        return Object::Borrow(values_[position]);
    }
    Object keyword(const char *name, Object otherwise = {}) const {
        for (Py_ssize_t i = 0; names_ != nullptr && i < PyTuple_GET_SIZE(names_); i++)
            if (Object::Borrow(PyTuple_GET_ITEM(names_, i)).str() == name) return Object::Borrow(values_[count_ + i]);
        return otherwise;
    }
    // Call `callable` with these same arguments.
    Object pass_to(const Object &callable) const {
        return Object::Steal(PyObject_Vectorcall(callable.get(), values_, size(), names_));
    }

  private:
    PyObject *const *values_;
    Py_ssize_t count_;
    PyObject *names_;
};

namespace detail {

inline const GenericFuncAPI *table = nullptr;
inline std::string module_name;

inline const GenericFuncAPI &Api() {
    if (table == nullptr) throw std::logic_error("genericfunc::Connect has not been called");
    return *table;
}

inline void SetError(PyObject *type, const std::exception &error) noexcept { PyErr_Format(type, "%s", error.what()); }

// Return what `action` does, or else null with its exception handed to Python.
template <class Action>
PyObject *Guarded(Action action) {
    try {
        return action().release();
    } catch (const Error &error) {
        error.restore();
    } catch (const std::bad_alloc &) {
        PyErr_NoMemory();
    } catch (const std::out_of_range &error) {
        SetError(PyExc_IndexError, error);
    } catch (const std::invalid_argument &error) {
        SetError(PyExc_ValueError, error);
    } catch (const std::domain_error &error) {
        SetError(PyExc_ValueError, error);
    } catch (const std::overflow_error &error) {
        SetError(PyExc_OverflowError, error);
    } catch (const std::exception &error) {
        SetError(PyExc_RuntimeError, error);
#ifdef __GLIBCXX__
    } catch (abi::__forced_unwind &) {
        throw;  // Python ends a daemon thread this way, and stopping it aborts the process.
#endif
    } catch (...) {
        PyErr_SetString(PyExc_RuntimeError, "C++ threw something that is no std::exception");
    }
    return nullptr;
}

// Declared only, in order to read off the parameters of a function or a lambda.
template <class R, class... P> std::tuple<std::decay_t<P>...> ParametersOf(R (*)(P...));
template <class R, class C, class... P> std::tuple<std::decay_t<P>...> ParametersOf(R (C::*)(P...));
template <class R, class C, class... P> std::tuple<std::decay_t<P>...> ParametersOf(R (C::*)(P...) const);
template <class F, class = decltype(&F::operator())>
auto ParametersOf(const F &) -> decltype(ParametersOf(&F::operator()));

template <class F, class Parameters = decltype(ParametersOf(std::declval<F>()))>
struct Closure;

template <class F, class... P>
struct Closure<F, std::tuple<P...>> {
    F body;
    std::string name;

    static PyObject *Run(void *data, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
        return Guarded([&] {
            Closure &self = *static_cast<Closure *>(data);
            if constexpr (std::is_same_v<std::tuple<P...>, std::tuple<Args>>) {
                return self.Invoke(Args(args, count, keywords));
            } else {
                if (keywords != nullptr)
                    RefuseArgument("%s takes no keyword arguments, and got %R.", self.name.c_str(), keywords);
                if (size_t(count) != sizeof...(P))
                    RefuseArgument("%s takes %zu positional argument%s, not %zd.", self.name.c_str(), sizeof...(P),
                                   sizeof...(P) == 1 ? "" : "s", count);
                return self.Unpack(args, std::index_sequence_for<P...>{});
            }
        });
    }

    static void Release(void *data) { delete static_cast<Closure *>(data); }

    template <size_t... Position>
    Object Unpack([[maybe_unused]] PyObject *const *args, std::index_sequence<Position...>) {
        return Invoke(Convert<P>(args[Position])...);
    }

    template <class T>
    static T Convert(PyObject *argument) {
        if constexpr (std::is_same_v<T, Object>) return Object::Borrow(argument);
        else return Object::Borrow(argument).as<T>();
    }

    template <class... Values>
    Object Invoke(Values &&...values) {
        if constexpr (std::is_void_v<std::invoke_result_t<F &, Values...>>) {
            body(std::forward<Values>(values)...);
            return {};
        } else {
            return body(std::forward<Values>(values)...);
        }
    }
};

}  // namespace detail

// GENERICFUNC_MODULE does this. A module that is made in another way, by pybind11 say, does it before all else.
inline void Connect(const std::string &module_name) {
    detail::table = GenericFunc_Import(module_name.c_str());
    if (detail::table == nullptr) throw Error();
    detail::module_name = module_name;
}

// A Python callable. A lambda or a C++ function converts to one, which remembers the line where that happened.
class Function : public Object {
  public:
    Function(Object callable) : Object(std::move(callable)) {}

    template <class F, std::enable_if_t<!std::is_base_of_v<Object, F>, int> = 0,
              class = decltype(detail::ParametersOf(std::declval<F>()))>
    Function(F body, const char *name = "<lambda>", const char *file = __builtin_FILE(), int line = __builtin_LINE())
        : Object(Make(std::move(body), {detail::module_name.c_str(), name, file, line})) {}

  private:
    template <class F>
    static Object Make(F body, const GenericFuncSource &source) {
        using Closure = detail::Closure<F>;
        const GenericFuncAPI &api = detail::Api();
        auto *closure = new Closure{std::move(body), source.name};
        return Steal(api.new_function(Closure::Run, closure, Closure::Release, &source));
    }
};

// The keyword arguments of Python's `register`: Options().priority(1).when([](int n) { return n < 256; }).
class Options {
  public:
    Options &when(Function condition) { return when_ = std::move(condition), *this; }
    Options &priority(int value) { return priority_ = value, *this; }
    Options &name(std::string value) { return name_ = std::move(value), *this; }
    Options &override(bool value = true) { return override_ = value, *this; }

  private:
    friend void Register(const Object &, const std::string &, const Function &, const Options &);
    Object when_;
    std::string name_;
    int priority_ = 0;
    bool override_ = false;
};

// Add an override to a generic function, or by its name to one that need not be defined yet.
inline void Register(const Object &generic, const std::string &key, const Function &function, const Options &options) {
    const char *name = options.name_.empty() ? nullptr : options.name_.c_str();
    GenericFuncOptions plain = {options.when_.get(), name, options.priority_, options.override_};
    detail::Check(detail::Api().register_func(generic.get(), key.c_str(), function.get(), &plain));
}

inline void Register(const Object &generic, const std::string &key, const Function &function) {
    Register(generic, key, function, Options());
}

// The object that Python's GenericFunc.get gives. Calling it dispatches on the current target.
class GenericFunc : public Object {
  public:
    explicit GenericFunc(Object object) : Object(std::move(object)) {
        if (!is_instance(Import("genericfunc").attr("GenericFunc")))
            detail::RefuseArgument("A generic function is needed, not %R.", get());
    }

    static GenericFunc Get(const char *name) { return GenericFunc(detail::Api().get(name)); }
    static GenericFunc Get(const std::string &name) { return Get(name.c_str()); }
    static GenericFunc Define(const std::string &name, const Function &default_function) {
        return GenericFunc(detail::Api().define(name.c_str(), default_function.get()));
    }

    GenericFunc set_default(const Function &function) const {
        detail::Check(detail::Api().set_default(get(), function.get()));
        return *this;
    }
    // Python's `register`, which is a reserved word here.
    GenericFunc register_func(const std::string &key, const Function &function, const Options &options = {}) const {
        Register(*this, key, function, options);
        return *this;
    }

  private:
    explicit GenericFunc(PyObject *stolen) : Object(Steal(stolen)) {}
};

// Its options are attributes: target.attr("max_num_threads").as<int>().
class Target : public Object {
  public:
    explicit Target(const Object &spec) : Object(Steal(detail::Api().new_target(spec.get()))) {}

    static std::optional<Target> Current() {
        Object current = Steal(detail::Api().current_target());
        return current.is_none() ? std::nullopt : std::optional<Target>(std::in_place, current);
    }

    std::string kind() const { return attr("kind").attr("name").str(); }
    std::vector<std::string> keys() const { return attr("keys").as<std::vector<std::string>>(); }
};

template <class Scope>
class With;

// `With<Target> scope("cuda");` is Python's `with Target("cuda"):` until the end of the block.
template <>
class With<Target> {
  public:
    explicit With(const Object &spec) : target_(spec) { detail::Check(detail::Api().enter_target(target_.get())); }
    With(const With &) = delete;
    With &operator=(const With &) = delete;
    // Not noexcept, since Python may end a daemon thread, by unwinding it, while the scope is being left.
    ~With() noexcept(false) {
        if (Py_IsInitialized() && detail::table->leave_target(target_.get()) < 0) PyErr_WriteUnraisable(target_.get());
    }

  private:
    Target target_;
};

namespace detail {

template <void (*Body)(const Object &)>
int Execute(PyObject *pointer) {
    PyObject *done = Guarded([&] {
        Object module = Object::Borrow(pointer);
        Connect(module.attr("__name__").str());
        Body(module);
        return module;
    });
    Py_XDECREF(done);
    return done == nullptr ? -1 : 0;
}

}  // namespace detail
}  // namespace genericfunc

// GENERICFUNC_MODULE(acme, module) { ... } makes the extension module `acme`, whose import runs the block.
// The module is in sys.modules by then, so the block may make targets that it serves itself.
#define GENERICFUNC_MODULE(name, variable)                                                                       \
    static void GenericFuncModule_##name(const ::genericfunc::Object &);                                         \
    PyMODINIT_FUNC PyInit_##name() {                                                                             \
        static PyModuleDef_Slot steps[] = {                                                                      \
            {Py_mod_exec, reinterpret_cast<void *>(::genericfunc::detail::Execute<GenericFuncModule_##name>)},   \
            {0, nullptr}};                                                                                       \
        static PyModuleDef definition = {                                                                        \
            PyModuleDef_HEAD_INIT, #name, nullptr, 0, nullptr, steps, nullptr, nullptr, nullptr};                \
        return PyModuleDef_Init(&definition);                                                                    \
    }                                                                                                            \
    static void GenericFuncModule_##name([[maybe_unused]] const ::genericfunc::Object &variable)

#endif
