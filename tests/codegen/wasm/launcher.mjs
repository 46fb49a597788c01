// Runs launches for node.py. A request is JSON, modules and memory; the reply is an error, if any, and the memory.
import { readSync, writeSync } from "node:fs";

function fill(bytes) {
  for (let done = 0, count; done < bytes.length; done += count) {
    count = readSync(0, bytes, done, bytes.length - done);
    if (count === 0) process.exit(0);
  }
  return bytes;
}

function receive() {
  const [length] = new Uint32Array(fill(new Uint8Array(4)).buffer);
  return fill(Buffer.alloc(length));
}

function send(bytes) {
  writeSync(1, Uint32Array.of(bytes.length));
  for (let done = 0; done < bytes.length; ) done += writeSync(1, bytes, done);
}

for (;;) {
  const { start, localBytes, launches } = JSON.parse(receive());
  const binaries = launches.map(receive);
  const contents = receive();
  // Local memory comes last, so that a kernel which takes too much of it traps.
  const local = 65536 * Math.ceil((start + contents.length) / 65536);
  const memory = new WebAssembly.Memory({ initial: (local + localBytes) / 65536 });
  const image = new Uint8Array(memory.buffer, start, contents.length);
  image.set(contents);
  let failure = "";
  try {
    launches.forEach(({ key, table, parts }, index) => {
      const { exports } = new WebAssembly.Instance(new WebAssembly.Module(binaries[index]), { env: { memory }, Math });
      for (let part = parts - 1; part >= 0; part--) exports[key](table, part, parts, local);
    });
  } catch (error) {
    failure = String(error);
  }
  send(Buffer.from(failure));
  send(image);
}
