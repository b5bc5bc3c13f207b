// Python objects and exceptions as C++ values. A part of genericfunc.hpp, which is the header to include.
#ifndef GENERICFUNC_OBJECT_HPP
#define GENERICFUNC_OBJECT_HPP

#include <Python.h>

#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

// Otherwise the dynamic linker would merge the inline variables of two plugins, whatever their versions.
#ifdef __GNUC__
#define GENERICFUNC_HIDDEN __attribute__((visibility("hidden")))
#else
#define GENERICFUNC_HIDDEN
#endif

namespace genericfunc GENERICFUNC_HIDDEN {

// A counted reference to any Python object. Numbers, strings and vectors convert to one; the default is None.
class Object {
  public:
    Object() noexcept : pointer_(Py_NewRef(Py_None)) {}
    Object(const char *text) : Object(Steal(PyUnicode_FromString(text))) {}
    Object(const std::string &text)
        : Object(Steal(PyUnicode_FromStringAndSize(text.data(), Py_ssize_t(text.size())))) {}
    template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
    Object(T number) : Object(Steal(FromNumber(number))) {}
    template <class T>
    Object(const std::vector<T> &items) : Object(Steal(PyList_New(0))) {
        for (const auto &item : items) attr("append")(item);
    }

    Object(const Object &other) noexcept : pointer_(Py_XNewRef(other.pointer_)) {}
    Object(Object &&other) noexcept : pointer_(other.release()) {}
    Object &operator=(Object other) noexcept {
        std::swap(pointer_, other.pointer_);
        return *this;
    }
    // A static object is destroyed after the interpreter.
    ~Object() {
        if (pointer_ != nullptr && Py_IsInitialized()) Py_DECREF(pointer_);
    }

    // Take over a new reference. Null, as CPython's functions return on failure, throws the pending exception.
    static Object Steal(PyObject *pointer);
    static Object Borrow(PyObject *pointer) { return Steal(Py_XNewRef(pointer)); }
    PyObject *get() const noexcept { return pointer_; }
    PyObject *release() noexcept { return std::exchange(pointer_, nullptr); }

    bool is(const Object &other) const noexcept { return pointer_ == other.pointer_; }
    bool is_none() const noexcept { return pointer_ == Py_None; }
    bool is_instance(const Object &type) const;
    Object attr(const char *name) const { return Steal(PyObject_GetAttrString(pointer_, name)); }
    void set_attr(const char *name, const Object &value) const;
    Object operator[](const Object &key) const { return Steal(PyObject_GetItem(pointer_, key.get())); }
    std::string str() const;

    // Call it. Keyword("name", value) arguments come last.
    template <class... Arguments>
    Object operator()(Arguments &&...arguments) const;

    // As bool, a number, std::string, Object, GenericFunc, Target, or a std::vector of one of them.
    template <class T>
    T as() const;

  private:
    struct Stolen {};
    Object(PyObject *pointer, Stolen) noexcept : pointer_(pointer) {}

    template <class T>
    static PyObject *FromNumber(T number) {
        if constexpr (std::is_same_v<T, bool>) return PyBool_FromLong(number);
        else if constexpr (std::is_floating_point_v<T>) return PyFloat_FromDouble(double(number));
        else if constexpr (std::is_signed_v<T>) return PyLong_FromLongLong(number);
        else return PyLong_FromUnsignedLongLong(number);
    }

    PyObject *pointer_;
};

struct Keyword {
    Keyword(const char *keyword, Object argument) : name(keyword), value(std::move(argument)) {}
    const char *name;
    Object value;
};

// A Python exception on its way through C++. Python gets the same object back, with its traceback.
class Error : public std::exception {
  public:
    // Take over the pending exception.
    Error() {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_SystemError, "a null object came with no exception");
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyErr_NormalizeException(&type, &value, &traceback);
        if (traceback != nullptr) PyException_SetTraceback(value, traceback);
        Py_XDECREF(type);
        Py_XDECREF(traceback);
        value_ = Object::Steal(value);
        PyObject *text = PyUnicode_FromFormat("%s: %S", Py_TYPE(value)->tp_name, value);
        const char *bytes = text == nullptr ? nullptr : PyUnicode_AsUTF8(text);
        PyErr_Clear();
        message_ = bytes == nullptr ? Py_TYPE(value)->tp_name : bytes;
        Py_XDECREF(text);
    }

    const char *what() const noexcept override { return message_.c_str(); }
    const Object &value() const noexcept { return value_; }

    // Make it the pending exception again.
    void restore() const noexcept {
        PyObject *value = value_.get();
        PyErr_Restore(PyObject_Type(value), Py_NewRef(value), PyException_GetTraceback(value));
    }

  private:
    Object value_;
    std::string message_;
};

inline Object Import(const char *module) { return Object::Steal(PyImport_ImportModule(module)); }

namespace detail {

inline int Check(int status) {
    if (status < 0) throw Error();
    return status;
}

template <class... Values>
[[noreturn]] void RefuseArgument(const char *format, Values... values) {
    PyErr_Format(Import("genericfunc").attr("ArgumentError").get(), format, values...);
    throw Error();
}

template <class T> inline constexpr bool is_vector = false;
template <class T> inline constexpr bool is_vector<std::vector<T>> = true;
template <class T> inline constexpr bool is_keyword = std::is_same_v<std::decay_t<T>, Keyword>;

template <class... Arguments>
constexpr bool KeywordsComeLast() {
    bool seen = false;
    for (bool each : {false, is_keyword<Arguments>...}) {
        if (seen && !each) return false;
        seen = each;
    }
    return true;
}

// An Object is passed as it is, which spares its reference count.
template <class T>
decltype(auto) ValueOf(const T &argument) {
    if constexpr (is_keyword<T>) return (argument.value);
    else if constexpr (std::is_base_of_v<Object, T>) return (argument);
    else return Object(argument);
}

template <class T>
void NoteName(std::vector<Object> &names, [[maybe_unused]] const T &argument) {
    if constexpr (is_keyword<T>) names.emplace_back(argument.name);
}

template <class... Values>
Object Call(PyObject *callable, size_t count, PyObject *keywords, const Values &...values) {
    PyObject *slots[] = {nullptr, values.get()...};  // The callee may use the first for `self`.
    return Object::Steal(PyObject_Vectorcall(callable, slots + 1, count | PY_VECTORCALL_ARGUMENTS_OFFSET, keywords));
}

template <class T>
T ToInteger(PyObject *object) {
    Object index = Object::Steal(PyNumber_Index(object));
    auto wide = [&] {
        if constexpr (std::is_signed_v<T>) return PyLong_AsLongLong(index.get());
        else return PyLong_AsUnsignedLongLong(index.get());
    }();
    if (wide == decltype(wide)(-1) && PyErr_Occurred()) throw Error();
    if (decltype(wide)(T(wide)) != wide) throw std::overflow_error(index.str() + " does not fit its C++ type");
    return T(wide);
}

}  // namespace detail

inline Object Object::Steal(PyObject *pointer) {
    if (pointer == nullptr) throw Error();
    return Object(pointer, Stolen{});
}

inline bool Object::is_instance(const Object &type) const {
    return detail::Check(PyObject_IsInstance(pointer_, type.get())) != 0;
}

inline void Object::set_attr(const char *name, const Object &value) const {
    detail::Check(PyObject_SetAttrString(pointer_, name, value.get()));
}

template <class... Arguments>
Object Object::operator()(Arguments &&...arguments) const {
    static_assert(detail::KeywordsComeLast<Arguments...>(), "a positional argument follows a Keyword");
    constexpr size_t count = (size_t{0} + ... + !detail::is_keyword<Arguments>);
    if constexpr (count == sizeof...(Arguments)) {
        return detail::Call(pointer_, count, nullptr, detail::ValueOf(arguments)...);
    } else {
        std::vector<Object> names;
        (detail::NoteName(names, arguments), ...);
        Object keywords = Steal(PyList_AsTuple(Object(names).get()));
        return detail::Call(pointer_, count, keywords.get(), detail::ValueOf(arguments)...);
    }
}

template <class T>
T Object::as() const {
    if constexpr (std::is_same_v<T, bool>) {
        return detail::Check(PyObject_IsTrue(pointer_)) != 0;
    } else if constexpr (std::is_integral_v<T>) {
        return detail::ToInteger<T>(pointer_);
    } else if constexpr (std::is_floating_point_v<T>) {
        double number = PyFloat_AsDouble(pointer_);
        if (number == -1.0 && PyErr_Occurred()) throw Error();
        return T(number);
    } else if constexpr (std::is_same_v<T, std::string>) {
        if (!PyUnicode_Check(pointer_)) detail::RefuseArgument("A string is needed, not %R.", pointer_);
        Py_ssize_t size;
        const char *bytes = PyUnicode_AsUTF8AndSize(pointer_, &size);
        if (bytes == nullptr) throw Error();
        return T(bytes, size_t(size));
    } else if constexpr (detail::is_vector<T>) {
        Object tuple = Steal(PySequence_Tuple(pointer_));
        T items;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple.get()); i++)
            items.push_back(Borrow(PyTuple_GET_ITEM(tuple.get(), i)).template as<typename T::value_type>());
        return items;
    } else {
        static_assert(std::is_base_of_v<Object, T>, "a Python object does not convert to this type");
        return T(*this);
    }
}

inline std::string Object::str() const { return Steal(PyObject_Str(pointer_)).as<std::string>(); }

}  // namespace genericfunc

#endif
