// Threads that wait for Redis in the place of TensorFlow's, of which there is only one a core.
#pragma once

#include <functional>

namespace graphedit {

// Runs `work` and then `done`. A lone caller's run at once, on its own thread, since a change of
// threads costs time and would free that thread for nothing. Otherwise another thread runs them.
// Neither may throw. Once the process has begun to exit, `done` is no longer called.
void RunWithoutBlocking(std::function<void()> work, std::function<void()> done);

}  // namespace graphedit
