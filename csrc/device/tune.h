#pragma once
#include <cstdlib>
#ifndef TUNE_RING
#define TUNE_RING 8192
#endif
namespace decodeops {
inline int tune(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : fallback;
}
}  // namespace decodeops
