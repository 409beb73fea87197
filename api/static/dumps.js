// Turns what a user drops or chooses into one file to upload. A folder goes as a tar, which only refers to its files.
const BLOCK = 512;
const encoder = new TextEncoder();

// An entry is { path, file }; a folder has no file.
async function* entriesUnder(item, path) {
  if (item.isFile) return yield { path, file: await new Promise((resolve, reject) => item.file(resolve, reject)) };
  yield { path };
  const reader = item.createReader();
  const nextBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let batch = await nextBatch(); batch.length; batch = await nextBatch()) {
    for (const child of batch) yield* entriesUnder(child, `${path}/${child.name}`);
  }
}

// The entries of each dropped item.
export function dropped(dataTransfer) {
  // The browser empties the list when the event ends, so it is read before anything is awaited.
  const items = [...dataTransfer.items].filter((item) => item.kind === "file");
  return Promise.all(items.map(async (item) => {
    const entry = item.webkitGetAsEntry();
    if (!entry?.isDirectory) return picked([item.getAsFile()]);
    const entries = [];
    for await (const each of entriesUnder(entry, entry.name)) entries.push(each);
    return entries;
  }));
}

export const picked = (files) => [...files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));

export const nameOf = (entries) => [...new Set(entries.map(({ path }) => path.split("/")[0]))].join("+");

// Several items are one dump if they are what a dump's folder holds.
export const isOneDump = (items) =>
  new Set(items.map(([{ path }]) => path)).size === items.length &&
  items.every(([{ path }]) => /^((step|rank|proc)_?\d*|dump_tensor_data|(dump|stack|construct)\.json(\.gz)?)$/i.test(path));

function header(type, size) {
  const block = new Uint8Array(BLOCK);
  const put = (at, text) => block.set(encoder.encode(text), at);
  put(0, "member");
  put(257, "ustar\x0000");
  put(124, size.toString(8).padStart(12, "0"));
  put(148, `        ${type}`); // the checksum counts its own place as spaces
  put(148, `${block.reduce((sum, byte) => sum + byte).toString(8).padStart(6, "0")}\0`);
  return block;
}

const member = (type, content) => [header(type, content.size), content, new Uint8Array(-content.size & (BLOCK - 1))];

export function asUpload(entries) {
  const [first] = entries;
  if (entries.length === 1 && first.file && !first.path.includes("/")) return first.file;
  // Type L is GNU tar's way to give the next member a name of any length.
  const parts = entries.flatMap(({ path, file }) => [
    ...member("L", new Blob([`${path}\0`])),
    ...member(file ? "0" : "5", file ?? new Blob()),
  ]);
  return new File([...parts, new Uint8Array(2 * BLOCK)], nameOf(entries));
}

// The browser refuses to read a file that has changed since it was chosen, and an upload would not say why.
export async function checkReadable(entries) {
  for (const { path, file } of entries) {
    await file?.slice(0, 1).arrayBuffer().catch(() => {
      throw new Error(`${path} has changed or moved since you chose it. Choose it again.`);
    });
  }
}
