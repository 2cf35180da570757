// All of libfarblk. See libfarblk(3).
#pragma once

#include "farblk/client.h"
#include "farblk/server.h"
