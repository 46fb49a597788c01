// An ordinary transformers.js program. Only vite.config.js knows of Ostinato.

import { cos_sim, env, pipeline, RawImage, TextStreamer } from "@huggingface/transformers";

// Set VITE_HUB to take the models from a mirror.
env.remoteHost = import.meta.env.VITE_HUB ?? env.remoteHost;

/** Loads the pipeline when its form is first submitted. `run` gets it, the form's fields and its output. */
function connect(id, [task, model, dtype], run) {
  const form = document.getElementById(id);
  const [button, output] = [form.querySelector("button"), form.querySelector("output")];
  let loaded;
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    try {
      output.value = `Loading ${model}…`;
      loaded ??= await pipeline(task, model, { dtype });
      output.value = "";
      output.value = await run(loaded, Object.fromEntries(new FormData(form)), output);
    } catch (error) {
      output.value = String(error);
    }
    button.disabled = false;
  };
}

connect("compare", ["feature-extraction", "Xenova/all-MiniLM-L6-v2", "fp32"], async (embed, { first, second }) => {
  const embeddings = await embed([first, second], { pooling: "mean" });
  return `Similarity: ${cos_sim(...embeddings.tolist()).toFixed(4)}`;
});

connect("classify", ["image-classification", "Xenova/resnet-50", "fp32"], async (classify, { image }) => {
  const classes = await classify(await RawImage.fromBlob(image), { top_k: 3 });
  return classes.map(({ label, score }) => `${label}: ${score.toFixed(4)}`).join("\n");
});

const CHAT = ["text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", "q4"];
connect("generate", CHAT, async (generate, { question }, output) => {
  const streamer = new TextStreamer(generate.tokenizer, {
    skip_prompt: true,
    callback_function: (text) => {
      output.value += text;
    },
  });
  const [{ generated_text }] = await generate([{ role: "user", content: question }], { max_new_tokens: 64, streamer });
  return generated_text.at(-1).content;
});
