// What `serving.py` tells the page, and what the page and its worker tell each other.

import type { Tensor } from "../player/ostinato.mjs";

/** An input's value. It has an example's strings or bytes in base 64, or one value for all elements, or is made up. */
export interface Recipe {
  name: string;
  type: Tensor.Type;
  dims: number[];
  data?: string | string[];
  fill?: string;
}

export interface Demo {
  title: string;
  entry: string;
  model: string;
  externalData: { path: string; data: string }[];
  providers: string[];
  inputs: { name: string; type: Tensor.Type; shape: (number | string | null)[] | null }[];
  examples: Recipe[][];
  /** Why the example, which was made up, cannot be run as it is. */
  problem: string | null;
}

/** Times are in milliseconds. `loading` is there only for a session's first trial. */
export interface Measurement {
  device: string;
  loading?: number;
  first: number;
  median: number;
  runs: number;
  outputs: { name: string; type: string; values: string }[];
}

export type Outcome = { measured: Measurement } | { unavailable: string } | { failure: string; isInput: boolean };
export type Report = Outcome | { status: string; fraction?: number };
