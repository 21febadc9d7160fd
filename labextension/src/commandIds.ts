/** Those that the views name. Each takes `kernelId`, and without it acts on the current notebook. */
export const CommandIDs = {
  openPanel: 'nbgpu:open-panel',
  openNotebook: 'nbgpu:open-notebook',
  showCell: 'nbgpu:show-cell',
  restart: 'nbgpu:restart',
  restartKeep: 'nbgpu:restart-keep',
  restartRunToCell: 'nbgpu:restart-run-to-cell',
  shutDown: 'nbgpu:shut-down',
  park: 'nbgpu:park',
  free: 'nbgpu:free',
  who: 'nbgpu:who',
  configure: 'nbgpu:configure',
  dismissOutcome: 'nbgpu:dismiss-outcome',
  dismissDeath: 'nbgpu:dismiss-death',
  toggleBadges: 'nbgpu:toggle-badges'
} as const;

export type CommandID = `nbgpu:${string}`;

/** The command of an `ActionType` of nbgpu/model/finding.py. */
export function commandFor(actionType: string): CommandID {
  return `nbgpu:${actionType.replace(/_/g, '-')}`;
}

export type CommandArguments = {
  kernelId?: string;
  cellId?: string;
  /** The button stands under a sentence that names the kernel. */
  isNamed?: boolean;
  limit?: string;
  device?: string;
  growth?: boolean;
};
