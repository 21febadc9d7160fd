import { ReactWidget } from '@jupyterlab/ui-components';
import React, { createContext, useCallback, useContext, useSyncExternalStore } from 'react';
import { Context } from '../context';
import { Model } from '../model';

const Provided = createContext<Context | null>(null);

export function useNbgpu(): Context {
  return useContext(Provided)!;
}

/** Draws the component again only when `select` gives another value. */
export function useModel<T>(select: (model: Model) => T): T {
  const { model } = useNbgpu();
  const subscribe = useCallback(
    (redraw: () => void) => {
      model.changed.connect(redraw);
      return () => void model.changed.disconnect(redraw);
    },
    [model]
  );
  return useSyncExternalStore(subscribe, () => select(model));
}

/** A Lumino widget whose components can reach the model and the commands. */
export abstract class View extends ReactWidget {
  constructor(
    protected readonly context: Context,
    className: string
  ) {
    super();
    this.addClass('nbgpu');
    this.addClass(className);
  }

  protected abstract content(): React.ReactNode;

  protected render(): JSX.Element {
    return <Provided.Provider value={this.context}>{this.content()}</Provided.Provider>;
  }
}

/** When the control that has the focus goes away, a browser drops the focus on the page. This catches it. */
export function keepFocusIn(node: HTMLElement): void {
  let focused: Element | null = null;
  node.addEventListener('focusin', () => (focused = document.activeElement));
  new MutationObserver(() => {
    if (focused && !focused.isConnected && document.activeElement === document.body) {
      node.focus({ preventScroll: true });
    }
    focused = node.contains(document.activeElement) ? document.activeElement : null;
  }).observe(node, { childList: true, subtree: true });
}
