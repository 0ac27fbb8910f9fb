/** A process that saves one new result after another, and prints each once it is saved. */
import { Cache } from '../../src/tune/cache.ts';
import { folderStore } from '../../src/tune/folder-store.ts';
import { Knowledge } from '../../src/tune/knowledge.ts';

const [folder, name, count] = process.argv.slice(2);
const knowledge = new Knowledge();
const cache = new Cache(folderStore(folder), knowledge);
const device = knowledge.byIdentity({ kind: 'cpu', name: 'test', driver: '1', generator: 'source' });
for (let index = 0; index < Number(count); index++) {
  device.standings(`${name}${index}`).updatedAt = 1;
  await cache.write();
  console.log(`${name}${index}`);
}
