// All that it takes to run transformers.js on Ostinato. `ostinato export-web` writes the folder `site`.

import { readFileSync } from "node:fs";
import { resolve } from "node:path";

const site = resolve(import.meta.dirname, "site");
const ostinato = resolve(site, JSON.parse(readFileSync(resolve(site, "manifest.json"))).entry);

// Only a page with these headers has threads.
const headers = { "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp" };

export default {
  resolve: { alias: { "onnxruntime-web/webgpu": ostinato, "onnxruntime-common": ostinato } },
  // The development server would bundle the build with the library, and lose the way to its files.
  optimizeDeps: { exclude: ["@huggingface/transformers"] },
  server: { headers },
  preview: { headers },
};
