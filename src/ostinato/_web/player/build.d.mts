// `bundling.py` writes this module, which says what a build holds.

import type { StoredFile } from "./format.mjs";
import type { Device, Options, Source } from "./internal.mjs";
import type { ModelSource } from "./ostinato.mjs";

export const BUILD: {
  name: string;
  /** The fingerprint changes whenever the compiler does. The worker is handed the files. */
  compiler: { fingerprint: string; files: StoredFile[] } | null;
  /** A provider that is not `named` is the default, and takes only real hardware. */
  providers: Record<string, (named: boolean) => Promise<Device>>;
  openModel(model: ModelSource, options: Options): Promise<Source>;
  /** Each is spelled out, so that a bundler finds it, and may move it. */
  files: Record<string, URL>;
};
