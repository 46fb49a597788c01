"""Clustered reductions: combines a value across some of a workgroup's threads, in a fixed order."""

from __future__ import annotations

from ostinato._codegen.wgsl.printer import Printer
from ostinato._dataclasses import dataclass

# The smallest subgroup that WebGPU allows.
_FEWEST_LANES = 4

_THROUGH_MEMORY = """var<workgroup> {name}_parts: array<{kind}, {threads}>;

fn {name}(own: {kind}, thread: i32) -> {kind} {{
  let member = thread / {spacing} % {size};
  {name}_parts[thread] = own;
  for (var reach = {size} / 2; reach > 0; reach /= 2) {{
    workgroupBarrier();
    if (member < reach) {{
      let a = {name}_parts[thread];
      let b = {name}_parts[thread + {spacing} * reach];
      {name}_parts[thread] = {combined};
    }}
  }}
  workgroupBarrier();
  let result = {name}_parts[thread - {spacing} * member];
  workgroupBarrier();
  return result;
}}"""

# The size of a subgroup is not known before the shader runs: a cluster may be part of one, or span several.
_THROUGH_SUBGROUPS = """var<workgroup> {name}_parts: array<{kind}, {threads}>;

fn {name}(own: {kind}, thread: i32, lanes: u32) -> {kind} {{
  var a = own;
  for (var reach = 1u; reach < min(lanes, {size}u); reach *= 2u) {{
    let b = subgroupShuffleXor(a, reach);
    a = {combined};
  }}
  if (lanes < {size}u) {{
    {name}_parts[thread] = a;
    workgroupBarrier();
    let first = thread - thread % {size};
    a = {name}_parts[first];
    for (var member = i32(lanes); member < {size}; member += i32(lanes)) {{
      let b = {name}_parts[first + member];
      a = {combined};
    }}
    workgroupBarrier();
  }}
  return a;
}}"""

_SCAN = """var<workgroup> {name}_parts: array<{kind}, {threads}>;

fn {name}_of(a: {kind}, b: {kind}) -> {kind} {{ return {combined}; }}

fn {name}(own: {kind}, carried: {kind}, thread: i32) -> array<{kind}, 2> {{
  let member = thread / {spacing} % {size};
  var prefix = own;
  for (var reach = 1; reach < {size}; reach *= 2) {{
    {name}_parts[thread] = prefix;
    workgroupBarrier();
    if (member >= reach) {{ prefix = {name}_of({name}_parts[thread - {spacing} * reach], prefix); }}
    workgroupBarrier();
  }}
  {name}_parts[thread] = {name}_of(carried, prefix);
  workgroupBarrier();
  var before = carried;
  if (member > 0) {{ before = {name}_parts[thread - {spacing}]; }}
  let after = {name}_parts[thread + {spacing} * ({size} - 1 - member)];
  workgroupBarrier();
  return array<{kind}, 2>(before, after);
}}"""


@dataclass(frozen=True)
class Cluster:
    """`size` of a workgroup's `threads`, `spacing` apart. All three are powers of two."""

    size: int
    threads: int
    spacing: int
    has_subgroups: bool

    @property
    def shuffles(self) -> bool:
        return self.has_subgroups and self.spacing == 1

    def function(self, name: str, kind: str, combined: str) -> str:
        """Defines a function that gives every member the result. `combined` is an expression of `a` and `b`."""
        template = _THROUGH_SUBGROUPS if self.shuffles else _THROUGH_MEMORY
        return template.format(name=name, kind=kind, combined=combined, **vars(self))

    def scan_function(self, name: str, kind: str, combined: str) -> str:
        """Defines a function that combines a carried value with those of the members before its own, and of all."""
        return _SCAN.format(name=name, kind=kind, combined=combined, **vars(self))

    def call(self, code: Printer, name: str, value: str) -> str:
        """All the threads of the workgroup must make the call together."""
        code.spend(self.size.bit_length() + self.size // _FEWEST_LANES * self.shuffles)
        return f"{name}({value}, thread{', lanes' * self.shuffles})"
