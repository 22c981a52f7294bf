// Superseded by views.h.
#pragma once

#include "core/views.h"
