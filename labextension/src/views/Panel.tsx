import React from 'react';
import { Context } from '../context';
import { formatDuration } from '../format';
import { cardIcon } from '../icons';
import { Model } from '../model';
import { trans } from '../translation';
import { CurrentNotebook } from './CurrentNotebook';
import { Code } from './FindingView';
import { Gpus, HostMemory } from './Machine';
import { OtherNotebooks, OtherProcesses } from './Others';
import { Notice } from './parts';
import { keepFocusIn, View } from './widget';

export class Panel extends View {
  constructor(context: Context) {
    super(context, 'nbgpu-panel');
    this.id = 'nbgpu-panel';
    this.title.icon = cardIcon;
    this.title.caption = trans.__('GPU Memory');
    this.node.tabIndex = 0;
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', this.title.caption);
    keepFocusIn(this.node);
    context.model.changed.connect(() => this.isVisible && this.update(), this);
  }

  protected onAfterShow(): void {
    this.context.model.setPanelOpen(true);
    this.update();
  }

  protected onAfterHide(): void {
    this.context.model.setPanelOpen(false);
  }

  protected onActivateRequest(): void {
    this.node.focus();
  }

  protected content(): React.ReactNode {
    const { model } = this.context;
    const { snapshot, current } = model;
    return (
      <>
        <div role="status" className="nbgpu-connection">
          {connectionNotice(model)}
        </div>
        {snapshot && (
          <div className={model.staleSeconds === null ? undefined : 'nbgpu-mod-stale'}>
            {current ? (
              <CurrentNotebook key={current.id} kernel={current} snapshot={snapshot} />
            ) : (
              <div className="nbgpu-current nbgpu-quiet">{absence(model)}</div>
            )}
            <Gpus snapshot={snapshot} />
            <HostMemory snapshot={snapshot} />
            <OtherNotebooks snapshot={snapshot} />
            <OtherProcesses snapshot={snapshot} />
          </div>
        )}
      </>
    );
  }
}

function absence({ currentId, currentTitle }: Model): string {
  if (currentTitle === null) {
    return trans.__('Open a notebook to see what it holds, cell by cell.');
  }
  return currentId
    ? trans.__('Waiting for the kernel of %1…', currentTitle)
    : trans.__('%1 has no kernel.', currentTitle);
}

function connectionNotice({ connection, refusal, staleSeconds }: Model): React.ReactNode {
  // Hidden from screen readers' announcements, which would otherwise repeat as the age goes up.
  const stale = staleSeconds !== null && (
    <span aria-live="off">{trans.__('These figures are stale: %1 old.', formatDuration(staleSeconds))}</span>
  );
  switch (connection) {
    case 'loading':
      return <div className="nbgpu-notice nbgpu-mod-working">{trans.__('Reading memory…')}</div>;
    case 'missing':
      return (
        <Notice title={trans.__('The server extension is not running')} warn>
          {trans.__('Install nbgpu where Jupyter runs, switch it on, and start Jupyter again:')}
          <Code code="jupyter server extension enable nbgpu" />
          {trans.__('Meanwhile, %gpu_status and %gpu_restart work in a cell.')}
        </Notice>
      );
    case 'unreachable':
      return (
        <Notice title={trans.__('The server cannot be reached')} warn>
          {refusal} {trans.__('Trying again.')} {stale}
        </Notice>
      );
    case 'refused':
      return (
        <Notice title={trans.__('The server refused')} warn>
          {trans.__('Log in again, or ask your admin for access to nbgpu.')} {stale}
        </Notice>
      );
    case 'incompatible':
      return (
        <Notice title={trans.__('The server has another release of nbgpu')} warn>
          {trans.__('Reload this page.')} {stale}
        </Notice>
      );
    case 'live':
      return (
        stale && (
          <Notice title={trans.__('The server is slow to measure')} warn>
            {stale}
          </Notice>
        )
      );
  }
}
