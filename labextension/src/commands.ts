import { Notification } from '@jupyterlab/apputils';
import { CommandRegistry } from '@lumino/commands';
import { ReadonlyPartialJSONObject } from '@lumino/coreutils';
import { Actions } from './actions/actions';
import { CommandArguments, commandFor, CommandID, CommandIDs } from './commandIds';
import { Context } from './context';
import { kernelName, messageOf } from './format';
import { Kernel } from './records';
import { trans } from './translation';

interface KernelCommand {
  label: string | ((args: CommandArguments) => string);
  caption?: string;
  can?: (kernel: Kernel) => boolean;
  run: (kernel: Kernel, args: CommandArguments) => Promise<unknown>;
}

interface Hooks {
  openPanel: () => void;
  toggleBadges: () => Promise<void>;
}

/** Gives the commands that belong in the palette. */
export function addCommands(context: Context, actions: Actions, hooks: Hooks): CommandID[] {
  const { commands, model } = context;
  const kernelOf = (args: CommandArguments) => model.kernel(args.kernelId ?? model.currentId);
  const add = (id: CommandID, { label, caption, can, run }: KernelCommand, dataset?: CommandRegistry.Dataset) => {
    const isEnabled = (args: ReadonlyPartialJSONObject) => {
      const kernel = kernelOf(args);
      return kernel !== undefined && (can?.(kernel) ?? true);
    };
    // The registry runs a command whether or not it is enabled.
    const execute = (args: ReadonlyPartialJSONObject) => isEnabled(args) && run(kernelOf(args)!, args);
    commands.addCommand(id, { label, caption, dataset, isEnabled, execute });
  };
  commands.addCommand(CommandIDs.openPanel, {
    label: trans.__('Show the GPU panel'),
    dataset: { action: 'open_panel' },
    execute: hooks.openPanel
  });
  commands.addCommand(CommandIDs.toggleBadges, {
    label: trans.__('Show memory badges on cells'),
    isToggled: () => model.preferences.showBadges,
    execute: hooks.toggleBadges
  });
  const buttons = Object.entries(findingButtons(context, actions, hooks));
  buttons.forEach(([action, command]) => add(commandFor(action), command, { action }));
  panelCommands(context, actions).forEach((command, id) => add(id, command));
  return [CommandIDs.openPanel, ...buttons.map(([action]) => commandFor(action)), CommandIDs.toggleBadges];
}

/** Anyone may have written a saved Finding, so it reaches no command that was not added as its button. */
export function buttonFor(commands: CommandRegistry, actionType: string): CommandID | undefined {
  const id = commandFor(actionType);
  return commands.dataset(id).action === actionType ? id : undefined;
}

/** By action type. Each is in the palette too. */
function findingButtons(context: Context, actions: Actions, hooks: Hooks): Record<string, KernelCommand> {
  const { canAct, canAsk } = actions;
  // On a parked kernel these would find nothing, or wake it.
  const isAwake = (kernel: Kernel) => canAsk(kernel) && !kernel.parked_bytes;
  return {
    restart: {
      label: trans.__('Restart (variables are lost)'),
      caption: trans.__('Restart the kernel, end its workers, and check that the GPU memory came back'),
      can: canAct,
      run: kernel => actions.restart(kernel)
    },
    restart_keep: {
      label: trans.__('Restart, keep variables'),
      caption: trans.__('Save variables to disk, restart, and bring them back. The kernel must be idle.'),
      can: kernel => canAsk(kernel) && !kernel.remote,
      run: kernel => {
        hooks.openPanel();
        return actions.restartAndKeep(kernel);
      }
    },
    restart_run_to_cell: {
      label: trans.__('Restart and run up to this cell'),
      caption: trans.__('Restart, then run the notebook from the top through this cell. Variables are lost.'),
      can: kernel => canAct(kernel) && context.documents.notebook(kernel.id) !== undefined,
      run: (kernel, { cellId }) => actions.restartAndRun(kernel, cellId)
    },
    free: {
      label: trans.__('Free cached memory'),
      caption: trans.__('Give back what old errors, outputs and caches hold. Variables stay. The kernel must be idle.'),
      can: isAwake,
      run: kernel => actions.report(kernel, '%gpu_free', trans.__('Freeing…'))
    },
    who: {
      label: trans.__('Largest variables'),
      caption: trans.__('List variables by the GPU memory that they hold. The kernel must be idle.'),
      can: isAwake,
      run: kernel => {
        hooks.openPanel();
        return actions.who(kernel);
      }
    },
    park: {
      label: ({ isNamed }) => (isNamed ? trans.__('Park it') : trans.__('Park in RAM')),
      caption: trans.__('Move its GPU data to RAM until it is next used. Nothing is lost. The kernel must be idle.'),
      can: kernel => isAwake(kernel) && kernel.gpu_bytes !== 0,
      run: kernel => actions.park(kernel)
    },
    shut_down: {
      label: ({ isNamed }) => (isNamed ? trans.__('Shut it down') : trans.__('Shut down')),
      caption: trans.__('End the kernel, after asking. Variables are lost.'),
      can: canAct,
      run: kernel => actions.shutDown(kernel)
    }
  };
}

function panelCommands({ model, documents }: Context, actions: Actions): Map<CommandID, KernelCommand> {
  const { canAsk } = actions;
  const say = (message: string) => Notification.info(message, { autoClose: 5000 });
  return new Map<CommandID, KernelCommand>()
    .set(CommandIDs.configure, {
      label: trans.__('Apply'),
      can: canAsk,
      run: (kernel, changes) => actions.configure(kernel, changes)
    })
    .set(CommandIDs.openNotebook, {
      label: trans.__('Open'),
      run: async kernel =>
        (await documents.open(kernel.id)) ||
        Notification.warning(
          trans.__(
            '%1 has been moved or deleted. Its kernel still runs, and a console can reach it.',
            kernelName(kernel)
          ),
          { autoClose: false }
        )
    })
    .set(CommandIDs.showCell, {
      label: trans.__('Go to the cell'),
      run: async (kernel, { cellId }) =>
        (cellId && (await documents.showCell(kernel.id, cellId))) || say(trans.__('That cell is no longer there.'))
    })
    .set(CommandIDs.dismissOutcome, {
      label: trans.__('Dismiss'),
      run: kernel => Promise.resolve(model.setWork(kernel.id, {}))
    })
    .set(CommandIDs.dismissDeath, {
      label: trans.__('Dismiss'),
      run: kernel => model.api.dismissDeath(kernel.id).catch(error => say(messageOf(error)))
    });
}
