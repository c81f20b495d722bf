// A small file-editing agent on Vercel's AI SDK, for agent_clis.py: node ai_sdk_agent.mjs PACKAGE URL TASK
import { readFile, writeFile } from "node:fs/promises";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, baseURL, prompt] = process.argv.slice(2);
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
const model = {
  // By default this one speaks Responses, and refers to earlier output by its id.
  "@ai-sdk/openai": createOpenAI({ baseURL, apiKey: "none" }),
  "@ai-sdk/openai-compatible": createOpenAICompatible({ name: "mlx-fill", baseURL, includeUsage: true }),
}[provider]("local");
for await (const text of streamText({ model, prompt, tools, stopWhen: stepCountIs(5) }).textStream) {
  process.stdout.write(text);
}
