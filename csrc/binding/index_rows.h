// Superseded by to_views.h.
#pragma once

#include "binding/to_views.h"
