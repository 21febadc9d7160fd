import { PathExt } from '@jupyterlab/coreutils';
import { ServiceManager, SessionAPI } from '@jupyterlab/services';
import { Documents } from '../documents';

/** JupyterLab moves the session of a renamed notebook only while it is open. A closed one would lose its kernel. */
export function followRenames(
  { contents, sessions, serverSettings }: ServiceManager.IManager,
  documents: Documents
): void {
  const follow = async (from: string, to: string) => {
    await sessions.refreshRunning();
    const moved = [...sessions.running()].filter(
      ({ id, path }) => `${path}/`.startsWith(`${from}/`) && !documents.followsItsFile(id)
    );
    for (const session of moved) {
      const path = to + session.path.slice(from.length);
      const name = session.path === from ? PathExt.basename(to) : session.name;
      await SessionAPI.updateSession({ id: session.id, path, name }, serverSettings);
    }
    await sessions.refreshRunning();
  };

  contents.fileChanged.connect((_, { type, oldValue, newValue }) => {
    if (type === 'rename' && oldValue?.path && newValue?.path) {
      // If this fails, opening the notebook from the panel says that it has moved.
      follow(contents.localPath(oldValue.path), contents.localPath(newValue.path)).catch(() => undefined);
    }
  });
}
