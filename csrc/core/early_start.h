// Whether a small kernel should be allowed to start early. It is a choice of speed, and cannot change a
// result.
#pragma once

namespace decodeops {

// An early start hides most of a launch, but only after a kernel that lets it. After any other it adds up to
// 0.15 us, which only a large kernel's longer preparation wins back. Only a graph under capture shows which
// kernel comes before, so outside one the answer is yes.
bool should_start_early(void* stream);

// Follows a launch that was told no, and so leaves no sign in the graph that it lets the next kernel start.
void note_ordinary_launch(void* stream);

}  // namespace decodeops
