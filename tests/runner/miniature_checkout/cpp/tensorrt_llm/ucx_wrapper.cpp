extern "C" int ucxWrapperVersion() { return 1; }
