"""Learns Connect Four by self-play, and then plays you in the terminal. It needs the games extra.

Training goes on where it stopped, so a second start goes straight to the game.
"""

import argparse

import bellmax as bx


def show(seen):
    for row in seen["observation"]:
        print(" ".join("X" if yours else "O" if its else "." for yours, its in row))
    print("1 2 3 4 5 6 7")


def you(seen):
    show(seen)
    free = [str(column + 1) for column in seen["action_mask"].nonzero()[0]]
    while (answer := input("You are X. Which column? ").strip()) not in free:
        print(f"Type one of {', '.join(free)}.")
    return int(answer) - 1


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3_000_000)
    parser.add_argument("--second", action="store_true", help="let the policy begin")
    options = parser.parse_args(arguments)
    run = bx.train(bx.PPO(), "pgx/connect_four", steps=options.steps, run_dir="runs/connect-four", resume=True)
    game = bx.Env("pettingzoo/classic/connect_four-v3", seats=["player_0" if options.second else "player_1"])
    (result,) = bx.evaluate(run.policy, game, opponent=you, episodes=1).returns
    print({1: "It wins.", 0: "A draw.", -1: "You win."}[result])


if __name__ == "__main__":
    main()
