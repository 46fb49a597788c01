// Carries out the commands of proxy.mjs.

import { answerRequests } from "../workers.mjs";
import { WasmDevice } from "./device.mjs";

class Host {
  /** Memory and recordings, by handle. @type {Map<number, any>} */
  #held = new Map();
  /** @type {any[]} */
  #results = [];
  /** @type {unknown} */
  #failure;

  /** @param {WasmDevice} device */
  constructor(device) {
    this.device = device;
  }

  /** After a failure it launches nothing, until `finish` has reported that. @param {any[][]} commands */
  async execute(commands) {
    for (const command of commands) {
      try {
        if (!this.#failure || !["replay", "time"].includes(command[0])) await this.#execute(command);
      } catch (error) {
        this.#failure ??= error;
      }
    }
  }

  /** @param {Transferable[]} transfer */
  async finish(transfer) {
    const [results, failure] = [this.#results.splice(0), this.#failure];
    this.#failure = undefined;
    await this.device.finish();
    if (failure) throw failure;
    for (const { buffer } of results) if (buffer) transfer.push(buffer);
    return results;
  }

  /** @param {any[]} command */
  async #execute([name, handle, ...operands]) {
    const [device, held] = [this.device, this.#held];
    const subject = held.get(handle);
    switch (name) {
      case "addKernels":
        return device.addKernels(handle);
      case "allocate":
        return held.set(handle, device.allocate(operands[0]));
      case "free":
        return held.delete(handle) && device.free(subject);
      case "write":
        return device.write(subject, operands[0], operands[1]);
      case "read":
        return this.#results.push(device.read(subject, operands[0], operands[1]));
      case "record": {
        const [launches, sizes, fault] = operands;
        for (const launch of launches) launch.buffers = launch.buffers.map(held.get, held);
        return held.set(handle, await device.record(launches, held.get(sizes), held.get(fault)));
      }
      case "replay":
        return subject.replay();
      case "time":
        return this.#results.push(subject.time());
      case "release":
        return held.delete(handle) && subject.release();
    }
  }
}

/** @type {Map<number, Host>} */
const hosts = new Map();

// A request opens a device, gives it commands, or else closes it.
answerRequests(async ({ id, open, commands, finishes }, transfer) => {
  if (open) hosts.set(id, new Host(new WasmDevice(open[0], open[1])));
  const host = /** @type {Host} */ (hosts.get(id));
  if (open) return host.device.description;
  if (!commands) return hosts.delete(id) && host.device.release();
  await host.execute(commands);
  return finishes && host.finish(transfer);
});
