from codegen.conftest import binaries  # noqa: F401
