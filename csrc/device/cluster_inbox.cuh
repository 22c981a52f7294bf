// Superseded by ptx.cuh.
#pragma once

#include "device/ptx.cuh"
