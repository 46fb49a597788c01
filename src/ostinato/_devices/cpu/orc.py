"""Links macOS's object files, which are Mach-O, through LLVM's ORC."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def link(binary: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> tuple[dict[str, int], object]:
    """The exports' addresses, and what keeps the code loaded.

    A JIT keeps some memory for every library that it has ever linked, so each has its own, which is freed with it.
    """
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(binary)
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    library = builder.link(llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True), "library")
    return {name: library[name] for name in exports}, library
