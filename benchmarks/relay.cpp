// The C++ in the middle of a call from Python to a Python override.
#include <genericfunc.hpp>

using namespace genericfunc;

GENERICFUNC_MODULE(relay, module) {
    module.set_attr("by_name", Function([](const Object &x) { return GenericFunc::Get("relay.hook")(x); }));
    module.set_attr("kept", Function([hook = GenericFunc::Get("relay.hook")](const Object &x) { return hook(x); }));
}
