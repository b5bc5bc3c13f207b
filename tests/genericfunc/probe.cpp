// Each part of the C++ wrapper, as a function that a test can call.
#include <genericfunc.hpp>

#include <memory>

using namespace genericfunc;

static int Twice(int n) noexcept { return 2 * n; }

GENERICFUNC_MODULE(probe, module) {
    auto def = [&](const char *name, auto body) { module.set_attr(name, Function(body, name)); };

    GenericFunc::Define("probe.width", Twice).register_func("gpu", [](int n) { return 256 * n; });  // [width]
    static GenericFunc outlives_python = GenericFunc::Define("probe.static", [] {});
    static Object last_reference = std::vector<int>{1, 2};

    def("get", [](const std::string &name) { return GenericFunc::Get(name); });
    def("call", [](const GenericFunc &f, const Object &x) { return f(x); });
    def("forward", [](const Args &args) { return args.pass_to(GenericFunc::Get("probe.width")); });
    def("pick", [](const Args &args) { return std::vector<Object>{args[1], args.keyword("größe", 7), args.size()}; });
    def("call_with_values", [](const Object &f) { return f(true, -1, 2.5, "text", Object(), Keyword("axis", 0u)); });
    def("convert", [](bool a, short b, unsigned long long c, double d, std::string e, std::vector<int> f) {
        return std::vector<Object>{a, b, c, d, e, f};
    });
    def("apply_to_itself", [](const Object &f) { return f(f); });

    def("set_default", [](const GenericFunc &f) { f.set_default([] { return "C++ default"; }); });
    def("override", [](const Object &generic, std::string key, Object held) {
        Register(generic, key, [held](const Args &) { return held; });
    });
    def("override_with_options", [](const GenericFunc &f) {
        auto options = Options().when([](int n) { return n < 10; }).priority(3).name("small").override();
        f.register_func("cpu", [calls = std::make_unique<int>(0)](int) mutable { return ++*calls; }, options);
    });

    def("current", []() -> Object {
        auto target = Target::Current();
        return target ? Object(std::vector<Object>{*target, target->kind(), target->keys()}) : Object();
    });
    def("within", [](const Target &target, const Object &f) {
        With<Target> scope(target);
        return f();
    });
    def("on_cuda", [](const Object &f) {
        With<Target> scope("cuda -arch=sm_90");
        return f();
    });

    def("catching", [](const Object &f) -> Object {
        try {
            return f();
        } catch (const Error &error) {
            return std::vector<Object>{error.value(), error.what()};
        }
    });
    def("throwing", [](std::string what) {
        if (what == "invalid_argument") throw std::invalid_argument(what);
        if (what == "domain_error") throw std::domain_error(what);
        if (what == "out_of_range") throw std::out_of_range(what);
        if (what == "overflow_error") throw std::overflow_error(what);
        if (what == "bad_alloc") throw std::bad_alloc();
        if (what == "bytes") throw std::runtime_error("bytes \xff %s");
        if (what == "int") throw 1;
        throw std::logic_error(what);
    });
}

// The same library is also this plugin.
GENERICFUNC_MODULE(half_done, module) {
    Import("genericfunc").attr("register_kind")("acme", Keyword("keys", "npu"));
    With<Target> its_own("acme");
    Register("f", "npu", [] { return "half done"; });
    GenericFunc::Define("g", [] {});
    throw std::runtime_error("no driver");
}
