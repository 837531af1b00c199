name: tscompile
description: Build, verify and package the models of a recipe.

inputs:
  recipe:
    description: The recipe's path.
    default: tscompile.toml
  output:
    description: The folder for artifacts, packages and the result.
    default: dist
  locked:
    description: Whether to fail if a Hub model has no pin in the recipe's lock file (true or false).
    default: "true"

outputs:
  result:
    description: The path of the JSON result.
    value: ${{ inputs.output }}/result.json

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.14"
        update-environment: false

    - uses: actions/cache@v4
      with:
        path: |
          ${{ inputs.output }}
          ~/.cache/tscompile
        key: tscompile-${{ runner.arch }}-${{ hashFiles(inputs.recipe) }}-${{ github.sha }}
        restore-keys: tscompile-${{ runner.arch }}-${{ hashFiles(inputs.recipe) }}-

    - name: Install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/tscompile"
        "$RUNNER_TEMP/tscompile/bin/pip" install --quiet "$GITHUB_ACTION_PATH"

    # Inputs reach the shell as variables, so that they stay text.
    - name: Build
      shell: bash
      env:
        RECIPE: ${{ inputs.recipe }}
        OUTPUT: ${{ inputs.output }}
        LOCKED: ${{ inputs.locked }}
      run: |
        case $LOCKED in
          true) options=(--locked) ;;
          false) options=() ;;
          *) echo "error: the input locked is neither true nor false. Give one of them." >&2; exit 1 ;;
        esac
        "$RUNNER_TEMP/tscompile/bin/tscompile" build --recipe="$RECIPE" --output="$OUTPUT" "${options[@]}" |
          tee -a "$GITHUB_STEP_SUMMARY"
