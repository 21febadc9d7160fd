/** The user's settings, as schema/plugin.json describes them. These hold until it has loaded, and notify of nothing. */
export const DEFAULT_PREFERENCES = {
  refreshSeconds: 1,
  showBadges: true,
  showParts: true,
  showStatusItem: true,
  explainFailures: true,
  notify: false,
  fullPercent: 90,
  idleMinutes: 30,
  idleGiB: 1
};

export type Preferences = typeof DEFAULT_PREFERENCES;
