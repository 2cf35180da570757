#include "daemon/program.h"

int main(int argc, char** argv) { return farblk::run_daemon({argv + 1, argv + argc}); }
