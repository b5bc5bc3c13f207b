// An extern schedule that is written once, and serves every target because it asks the target for its loops.
//
// Operators use it on any target with the key "cpp", such as "cpu -device=cpp" or "opencl -device=cpp".
#include <genericfunc.hpp>

#include <unordered_set>

using genericfunc::Function;
using genericfunc::GenericFunc;
using genericfunc::Import;
using genericfunc::Object;

static Object ScheduleExtern(const Object &outs) {
    Object te = Import("schedules").attr("te");
    Object schedule = te.attr("create_schedule")(outs);
    auto stages = schedule.attr("stages").as<std::vector<Object>>();

    // A library call reads whole arrays, so its inputs must be stored.
    std::unordered_set<PyObject *> stored;
    std::vector<Object> computed;
    for (const Object &stage : stages) {
        Object op = stage.attr("op");
        if (op.is_instance(te.attr("ComputeOp"))) {
            computed.push_back(stage);
        } else {
            for (const Object &input : op.attr("input_tensors").as<std::vector<Object>>())
                stored.insert(schedule[input].get());
        }
    }

    std::vector<Object> outputs;
    for (const Object &stage : computed) {
        if (stored.count(stage.get()) == 0 && stage.attr("inlining_obstacle")().is_none())
            stage.attr("compute_inline")();
        else
            outputs.push_back(stage.attr("op").attr("output")(0));
    }

    // The target's override runs, whichever language and package it is in.
    GenericFunc arrange = GenericFunc::Get("schedule_injective_from_existing");
    for (const Object &output : outputs) arrange(schedule, output);
    return schedule;
}

GENERICFUNC_MODULE(cpp_schedule, module) {
    Import("schedules");  // It defines the generic functions that are named here.
    Function schedule_extern(ScheduleExtern, "schedule_extern_in_cpp");
    GenericFunc::Get("schedule_extern").register_func("cpp", schedule_extern);
    module.set_attr("schedule_extern", schedule_extern);
}
