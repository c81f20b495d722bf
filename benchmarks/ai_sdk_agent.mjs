// A small file-editing agent on Vercel's AI SDK, for agent_clis.py: node ai_sdk_agent.mjs URL TASK
import { readFile, writeFile } from "node:fs/promises";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, prompt] = process.argv.slice(2);
const tools = {
  read: tool({
    description: "Read a file.",
    inputSchema: z.object({ path: z.string() }),
    execute: ({ path }) => readFile(path, "utf8"),
  }),
  edit: tool({
    description: "Replace some text in a file.",
    inputSchema: z.object({ path: z.string(), old: z.string(), replacement: z.string() }),
    execute: async ({ path, old, replacement }) => {
      await writeFile(path, (await readFile(path, "utf8")).replace(old, () => replacement));
      return "Edited.";
    },
  }),
};
const model = createOpenAICompatible({ name: "mlx-fill", baseURL, includeUsage: true })("local");
for await (const text of streamText({ model, prompt, tools, stopWhen: stepCountIs(5) }).textStream) {
  process.stdout.write(text);
}
