// The counts of launches, copies, waits, pins and contexts that tests read.
#include <unistd.h>

#include <map>

#include "runtime.h"

namespace emu {
namespace {

struct Counts {
    std::mutex lock;
    std::map<std::string, long> by_name;
};

}  // namespace

void count(const std::string& name, long by) {
    // Counted apart, because only a wait on the main thread holds up training.
    bool is_main_thread = gettid() == getpid();
    auto& counts = the<Counts>();
    std::lock_guard held(counts.lock);
    counts.by_name[is_main_thread ? name : name + " (other threads)"] += by;
}

// For tests. The counts since the last call, as a JSON object. The text is valid until this thread's next call.
extern "C" const char* emu_counts() {
    auto& counts = the<Counts>();
    std::lock_guard held(counts.lock);
    std::string members;
    for (const auto& [name, number] : counts.by_name) {
        members += members.empty() ? "" : ",";
        members += '"' + name + "\":" + std::to_string(number);
    }
    counts.by_name.clear();
    thread_local std::string text;
    text = '{' + members + '}';
    return text.c_str();
}

}  // namespace emu
