"""The float64 functions that kernels call: JavaScript's `Math`, and what it lacks or defines otherwise than C."""

# Each with its number of parameters.
IMPORTED = {"exp": 1, "log": 1, "sin": 1, "cos": 1, "tanh": 1, "pow": 2}

# Math.pow gives NaN for 1 to the power of NaN, and for 1 or -1 to an infinite power.
_POWER = """(func $power (param $x f64) (param $y f64) (result f64)
  f64.const 1
  local.get $x local.get $y call $pow
  local.get $x f64.const 1 f64.eq
  local.get $x f64.const -1 f64.eq local.get $y f64.abs f64.const inf f64.eq i32.and
  i32.or select
)
"""

# Long division in base 2, each step of which is exact.
_FMOD = """(func $fmod (param $x f64) (param $y f64) (result f64)
  (local $rest f64) (local $step f64)
  local.get $x f64.abs local.tee $rest f64.const inf f64.lt
  local.get $y f64.abs local.tee $y local.tee $step f64.const 0 f64.gt
  i32.and i32.eqz if
    f64.const nan return
  end
  loop
    local.get $step f64.const 2 f64.mul local.get $rest f64.le if
      local.get $step f64.const 2 f64.mul local.set $step br 1
    end
  end
  loop
    local.get $step local.get $rest f64.le if
      local.get $rest local.get $step f64.sub local.set $rest
    end
    local.get $step f64.const 0.5 f64.mul local.tee $step local.get $y f64.ge
    local.get $rest local.get $y f64.ge i32.and br_if 0
  end
  local.get $rest local.get $x f64.copysign
)
"""

# With g = exp(-x^2) / sqrt(pi): below 2, the series 2gx (1 + 2x^2/3 (1 + 2x^2/5 (1 + ...))), and from there on
# 1 - g / (x + (1/2) / (x + (2/2) / (x + ...))). Both are taken from their 60th term back.
_ERF = """(func $erf (param $x f64) (result f64)
  (local $size f64) (local $square f64) (local $n f64) (local $series f64) (local $fraction f64) (local $g f64)
  local.get $x f64.abs local.tee $size local.tee $fraction local.get $size f64.mul local.set $square
  f64.const 60 local.set $n
  loop
    local.get $series local.get $square f64.mul local.get $n f64.const 0.5 f64.add f64.div
    f64.const 1 f64.add local.set $series
    local.get $n f64.const 0.5 f64.mul local.get $fraction f64.div local.get $size f64.add local.set $fraction
    local.get $n f64.const 1 f64.sub local.tee $n f64.const 0 f64.gt br_if 0
  end
  local.get $square f64.neg call $exp f64.const 0.5641895835477563 f64.mul local.set $g
  local.get $g f64.const 2 f64.mul local.get $series f64.mul local.get $size f64.mul
  f64.const 1 local.get $g local.get $fraction f64.div f64.sub
  local.get $size f64.const 2 f64.lt select local.get $x f64.copysign
)
"""

DEFINED = {"power": _POWER, "fmod": _FMOD, "erf": _ERF}
