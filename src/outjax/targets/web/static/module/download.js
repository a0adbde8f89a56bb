// Reading the folder's files.

/** The bytes of each file, given as {url, bytes}. */
function download(files, onProgress) {
  const total = files.reduce((sum, file) => sum + file.bytes, 0);
  let loaded = 0;
  const advance = (bytes) => onProgress({ loaded: Math.min((loaded += bytes), total), total });
  return Promise.all(
    files.map(async (file) => {
      const url = new URL(file.url, import.meta.url);
      try {
        return await (url.protocol === "file:" ? readBytes : fetchBytes)(url, advance);
      } catch (cause) {
        throw new Error(`Cannot download ${url}: ${cause.message.replace(/\.$/, "")}.`, { cause });
      }
    }),
  );
}

async function fetchBytes(url, advance) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`HTTP status ${response.status}`);
  const counter = new TransformStream({
    transform(chunk, next) {
      advance(chunk.length);
      next.enqueue(chunk);
    },
  });
  return new Uint8Array(await new Response(response.body.pipeThrough(counter)).arrayBuffer());
}

async function readBytes(url, advance) {
  const name = "node:fs/promises"; // not a literal, which bundlers would try to include
  const bytes = await (await import(name)).readFile(url);
  advance(bytes.length);
  return bytes;
}
