from onefile_rl.cli import main

main()
