"""The C export: a header, one source with the cubins inside, and a CMakeLists.txt."""
