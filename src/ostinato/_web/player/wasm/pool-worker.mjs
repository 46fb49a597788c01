// One of a pool's threads. Each message brings more kernels.

import { answerRequests } from "../workers.mjs";
import { Scheduler } from "./scheduler.mjs";

/** @type {Scheduler} */
let scheduler;

answerRequests(async ({ thread, threads, words, message, libraries }) => {
  scheduler ??= new Scheduler(thread, threads, words);
  for (const library of libraries) await scheduler.add(library);
  // Serving blocks this thread, so the reply goes first.
  setTimeout(() => scheduler.serve(message));
});
