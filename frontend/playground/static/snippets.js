// Writes a request as runnable curl or Python. The API key is never included.

const KEY_VARIABLE = "VERGENCE_API_KEY";
const LINE_WIDTH = 88;
// JSON leaves these as they are, but a terminal or an editor would act on them.
const UNPRINTABLE = /[\x7f-\x9f\u2028\u2029]/g;

/** The body goes to standard input, since an argument may hold only 128 KiB. */
export function curl(request, baseUrl, withKey) {
  const words = [
    `curl '${baseUrl.replaceAll("'", "%27")}/chat/completions'`,
    ...(withKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    "-H 'Content-Type: application/json'",
    "--data-binary @- <<'JSON'",
  ];
  return `${words.join(" \\\n  ")}\n${literal(request, "  ")}\nJSON\n`;
}

export function python(request, baseUrl, withKey) {
  const keywords = Object.entries({ model: "", ...request }).map(
    ([name, value]) => `    ${name}=${literal(value, "    ", "    ")},`,
  );
  const key = withKey ? `os.environ["${KEY_VARIABLE}"]` : '"none"';
  return `${withKey ? "import os\n\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${literal(baseUrl)}, api_key=${key})
stream = client.chat.completions.create(
${keywords.join("\n")}
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content, end="", flush=True)

print()
`;
}

/** JSON, with short values on one line. It is valid Python too: requests hold no boolean or null. */
function literal(value, step, margin = "") {
  if (typeof value !== "object") {
    const escape = (character) => `\\u${character.charCodeAt().toString(16).padStart(4, "0")}`;
    return JSON.stringify(value).replace(UNPRINTABLE, escape);
  }
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Object.entries(value).map(
    ([name, item]) => (Array.isArray(value) ? "" : `"${name}": `) + literal(item, step, margin + step),
  );
  const line = open + items.join(", ") + close;
  if (margin.length + line.length <= LINE_WIDTH && !line.includes("\n")) return line;
  return `${open}\n${items.map((item) => margin + step + item).join(",\n")}\n${margin}${close}`;
}
