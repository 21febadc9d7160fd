import { LabIcon } from '@jupyterlab/ui-components';

export const cardIcon = new LabIcon({
  name: 'nbgpu:card',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="M1 3h3v2h17a2 2 0 0 1 2 2v8a2 2 0 0 1-2 2H4v4H2V5H1z' +
    'm15.5 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8zm0 2.5a1.5 1.5 0 1 1 0 3 1.5 1.5 0 0 1 0-3z' +
    'M6 7.5V9h4.5V7.5zm0 2.75v1.5h4.5v-1.5zM6 13v1.5h4.5V13zm1 5h10v2H7z"/></svg>'
});

export const parkIcon = new LabIcon({
  name: 'nbgpu:park',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3" fill="#616161" d="M6 6h4v12H6zm8 0h4v12h-4z"/></svg>'
});
