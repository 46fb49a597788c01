"""Object files in this process, and what is known of its processor."""

import ctypes
import gc
import math
import weakref

import llvmlite.binding as llvm
import numpy as np
import pytest

from ostinato._codegen.backend import build
from ostinato._devices import cpu
from ostinato._devices.cpu import cpuid, orc
from ostinato._devices.cpu.linker import link
from ostinato._devices.cpu.system import FAMILY, SYSTEM
from ostinato._errors import EPFail
from ostinato._plan.plan import Program

# It has constants of several sizes, zeros, a frame that Windows probes, and imports that it calls or only points to.
SOURCE = """
@zeros = internal global [65536 x i8] zeroinitializer, align 64
@table = internal constant [3 x double] [double 1.5, double 2.5, double 3.5]
@pointer = internal constant ptr @table
declare double @exp(double)
declare double @given(double)

define void @kernel(ptr %data) nounwind {
  %frame = alloca [90000 x i8], align 64
  store volatile ptr @given, ptr %frame
  %function = load volatile ptr, ptr %frame
  %x = load double, ptr %data
  %power = call double @exp(double %x)
  %direct = call double @given(double %power)
  %indirect = call double %function(double %direct)
  %scaled = fmul double %indirect, 1.234567
  %table = load volatile ptr, ptr @pointer
  %entry = load double, ptr %table
  %zero = load volatile double, ptr getelementptr (i8, ptr @zeros, i64 65528)
  %first = insertelement <2 x double> poison, double %scaled, i32 0
  %sum = fadd double %entry, %zero
  %both = insertelement <2 x double> %first, double %sum, i32 1
  %result = fadd <2 x double> %both, <double 0.25, double 100.0>
  store <2 x double> %result, ptr %data, align 8
  ret void
}
"""
DOUBLED = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(lambda x: 2 * x)
IMPORTS = {"given": ctypes.cast(DOUBLED, ctypes.c_void_p).value}


@pytest.fixture(scope="module")
def binary():
    (built,) = build([Program("kernel", SOURCE)], cpu.target_for("", {}))
    return built


def check(address):
    data = np.array([0.5, 0])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(data.ctypes.data)
    np.testing.assert_allclose(data, [4 * math.exp(0.5) * 1.234567 + 0.25, 101.5], rtol=1e-14)


def test_constants_zeros_and_imports_are_reached(binary):
    library = link(binary, ["kernel"], IMPORTS)
    check(library.exports["kernel"])


@pytest.mark.skipif(SYSTEM == "macos" or FAMILY != "x86_64", reason="it is that of ELF on x86-64")
def test_the_large_code_model_of_stored_engines_for_windows():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    family = llvm.Target.from_triple(llvm.get_process_triple() + "-elf" * (SYSTEM == "windows"))
    module = llvm.parse_assembly(SOURCE.replace("declare", "declare dso_local"))
    library = link(
        family.create_target_machine(reloc="pic", codemodel="large").emit_object(module), ["kernel"], IMPORTS
    )
    check(library.exports["kernel"])


@pytest.mark.skipif(SYSTEM == "windows", reason="JITLink does not load ELF there")
def test_orc_links_the_same(binary):
    exports, _memory = orc.link(binary, ["kernel"], IMPORTS)
    gc.collect()
    check(exports["kernel"])


def test_code_is_freed_with_its_library(binary):
    memory = weakref.ref(link(binary, ["kernel"], IMPORTS).memory)
    assert memory() is None


def test_failures_name_their_cause(binary):
    with pytest.raises(EPFail, match=r"kernel could not be loaded: .*given"):
        link(binary, ["kernel"], {})
    with pytest.raises(EPFail, match="absent could not be loaded"):
        link(binary, ["absent"], IMPORTS)
    for length in range(0, len(binary), 61):
        with pytest.raises(EPFail, match="could not be loaded"):
            link(binary[:length], ["kernel"], IMPORTS)


@pytest.mark.skipif(FAMILY != "x86_64", reason="it is x86-64's")
def test_cpuid_agrees_with_llvm():
    theirs = llvm.get_host_cpu_features()
    known = {name for bits in cpuid._FEATURES.values() for name in bits}
    name, features = cpuid.identify()
    assert name
    assert features == {name for name in known if theirs[name]}
