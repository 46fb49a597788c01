// The fields that the player reads of what `_plan/schema.py` and `parts.py` write. docs/formats.md has them all.

/** A row of its Plan's `dims`. */
export type Dim = number;

/** Integers are text, since JSON's numbers lose those past 2**53. A sum is of coefficients and their factors. */
export type DimRow =
  ["constant", string] | ["symbol", string, string, string] | ["quotient" | "min" | "max", Dim, Dim] | ["sum", Dim[][]];

/** A slot of the arena by its number, or a weight by its key. */
export type Location = number | string;

export interface Stored {
  kind: "stored";
  location: Location;
  dtype: string;
  shape: Dim[];
}

export interface Held {
  kind: "held";
  name: string;
  shape: Dim[] | null;
}

export type Operand = Stored | Held;

export interface Origin {
  name: string;
  operator: string;
  module: string[];
}

export interface Variant {
  kernel: string;
  grid: Dim[];
  limits: [Dim, number][];
}

export interface Step {
  name: string;
  variants: Variant[];
  buffers: Location[];
  origins: Origin[];
  flops: Dim;
  bytes: Dim;
}

export interface Segment {
  kind: "segment";
  steps: Step[];
  sizes: Dim[];
  needs: [number, Dim[]][];
  faults: [number, string][];
}

export interface Fetch {
  kind: "fetch";
  source: Operand;
  symbols: [string, number][];
}

export interface Check {
  kind: "requirement" | "guard";
  condition: Dim;
  message: (string | Dim)[];
}

/** The compiler's worker reads the rest. */
export interface HostCall {
  kind: "call";
  origin: Origin;
  arguments: (Operand | null)[];
  results: Operand[];
}

export type Instruction =
  | Segment
  | Fetch
  | Check
  | HostCall
  | { kind: "assign"; symbols: [string, Dim][] }
  | { kind: "branch"; condition: Dim; taken: Instruction[]; otherwise: Instruction[] }
  | { kind: "loop"; condition: Dim; body: Instruction[] }
  | { kind: "refusal"; exception: string; message: string };

/** An input whose slot is its `output`'s too. It is laid out as if `axis` had the size of its group's capacity. */
export interface SharedBuffer {
  output: string;
  axis: number;
  group: number;
}

export interface Plan {
  dims: DimRow[];
  inputs: [string, Operand][];
  outputs: [string, Operand][];
  body: Instruction[];
  complete: boolean;
  inPlace: [string, SharedBuffer][];
}

export interface TensorType {
  kind: "tensor";
  dtype: string;
  shape: (number | string | null)[] | null;
}

export type ValueType = TensorType | { kind: "sequence" | "optional" | "map"; element: ValueType };

export interface Declaration {
  name: string;
  type: ValueType | null;
}

/** `defaults` are inputs that have a weight of their name, and may be fed all the same. */
export interface Signature {
  inputs: Declaration[];
  defaults: Declaration[];
  outputs: Declaration[];
}

export interface StoredFile {
  name: string;
  bytes: number;
  checksum: number;
}

/** A weight's key, an offset into it, and a length in whole words. */
export type Stretch = [string, number, number];

/** Plans for one provider, with their kernels and the weights that earlier parts lack. */
export interface Part {
  plans: Plan[];
  kernels: (StoredFile & { features: string[] })[];
  weights: Record<string, number>;
  weightFiles: (StoredFile & { stretches: Stretch[] })[];
}

/** model.json. */
export interface Model {
  format: number;
  signature: Signature;
  providers: Record<string, Part>;
  declined: Record<string, string>;
}
