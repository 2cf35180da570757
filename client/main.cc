#include "client/commands/commands.h"

int main(int argc, char** argv) { return farblk::cli::run({argv + 1, argv + argc}); }
