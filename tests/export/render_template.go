// Renders a template as Ollama does, for each conversation on standard input.
package main

import (
	"encoding/json"
	"os"
	"strconv"
	"strings"
	"text/template"
)

type call struct {
	Function struct {
		Name      string
		Arguments map[string]any
	}
}

type message struct {
	Role, Content, ToolName string
	ToolCalls               []call `json:"tool_calls"`
}

var functions = template.FuncMap{
	"json": func(value any) string {
		written, _ := json.Marshal(value)
		return string(written)
	},
	"currentDate":   func() string { return "2031-03-05" },
	"yesterdayDate": func() string { return "2031-03-04" },
}

func main() {
	var job struct {
		Template      string
		Conversations [][]message
		Tools         []any
	}
	if err := json.NewDecoder(os.Stdin).Decode(&job); err != nil {
		panic(err)
	}
	printable := strings.Map(func(r rune) rune {
		if strconv.IsPrint(r) || r == '\n' {
			return r
		}
		return -1
	}, job.Template)
	parsed := template.Must(template.New("").Funcs(functions).Parse(printable))
	prompts := []string{}
	for _, messages := range job.Conversations {
		system := ""
		if messages[0].Role == "system" {
			system = messages[0].Content
		}
		var prompt strings.Builder
		if err := parsed.Execute(&prompt, map[string]any{"System": system, "Messages": messages, "Tools": job.Tools}); err != nil {
			panic(err)
		}
		prompts = append(prompts, prompt.String())
	}
	json.NewEncoder(os.Stdout).Encode(prompts)
}
