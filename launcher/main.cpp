#include <deepshard/launcher/commands.h>

int main(int argc, char** argv) { return deepshard::launcher::run_command(argc, argv); }
